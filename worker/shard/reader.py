"""What the first stage makes of each kind of request."""

from tensorherd.errors import InvalidRequest
from tensorherd.v1.inference_pb2 import GenerateRequest, Sampling, TokenIds
from tensorherd.v1.model_pb2 import Method
from tensorherd.weights.source import Source
from tensorherd.worker.engine.metadata import read_generation_config, read_tokenizer
from tensorherd.worker.engine.model.examples import Examples
from tensorherd.worker.engine.pooling import Pooling
from tensorherd.worker.engine.requests.generation import Generation
from tensorherd.worker.engine.requests.inputs import Inputs
from tensorherd.worker.engine.requests.packer import Packer
from tensorherd.worker.engine.requests.prompts import Prompts, Senses
from tensorherd.worker.engine.requests.tasks import Task, Tasks
from tensorherd.worker.engine.stage import Stage

_ONE_TOKEN = GenerateRequest(token_ids=TokenIds(ids=[0]), sampling=Sampling(max_tokens=1))


class Reader:
    def __init__(self, source: Source, stage: Stage, examples: Examples) -> None:
        model, method, context = stage.model, stage.model.method, stage.limits.max_context
        tokenizer = read_tokenizer(source)
        inputs, encodes = Inputs(model.module, examples, context), model.module.config.is_encoder_decoder
        pooling = Pooling(source, generates=method.decoding != Method.NONE)
        self._tasks = Tasks(method, inputs, tokenizer, pooling, stage.positions, context)
        self.packer, self._prompts = Packer(method, self._tasks.padding), None
        self._reads_text = model.module.main_input_name == "input_ids"
        if method.decoding != Method.NONE:
            senses = Senses(
                inputs if encodes or method.images else None,
                model.module.main_input_name if encodes else "",
                examples.processor if method.images else None,
                method.no_images,
            )
            self._prompts = Prompts(
                tokenizer, read_generation_config(source), inputs.vocabulary, context, senses, scores=model.is_flat
            )

    def begin(self, request: GenerateRequest) -> Generation | Task:
        if request.task == GenerateRequest.CHECK and self._prompts and self._reads_text:
            request = _ONE_TOKEN
        if request.task not in (GenerateRequest.GENERATE, GenerateRequest.COUNT):
            return self._tasks.begin(request)
        if self._prompts is None:
            raise InvalidRequest("this model does not generate; call `forward` or `embed`")
        return self._prompts.begin(request)
