"""The token files in a coordinator's directory, and its user's login."""

import itertools
import logging
import sys

from tensorherd.coordinator.access import Access
from tensorherd.errors import AlreadyExists, Unauthenticated
from tensorherd.settings import CoordinatorSettings
from tensorherd.specs import Scope, TokenSpec
from tensorherd.tokens import Token, log_in, login_path

log = logging.getLogger(__name__)


async def hand_out_tokens(access: Access, settings: CoordinatorSettings, *, announce: bool) -> None:
    join, admin = await _token_file(access, settings, "join"), await _token_file(access, settings, "admin")
    # Anything but a terminal may be a log.
    shown = join.encode() if join and sys.stdout.isatty() else settings.dir / "join.token"
    if announce and join:
        print(f"Join a worker with:\n\n    tensorherd worker --join {shown}\n", flush=True)
    elif announce:
        print("To join a worker, make a token with `tensorherd token create NAME --scope join`.", flush=True)
    if settings.login and admin and (announce or _is_logged_in_with(admin)):
        try:
            if kept := log_in(admin):
                print(f"Your login to another cluster was moved to {kept}.", flush=True)
        except OSError as error:
            log.warning("cannot log this user in (%s); use `tensorherd login %s`", error, settings.dir / "admin.token")


def _is_logged_in_with(token: Token) -> bool:
    try:
        return Token.given(login_path()).secret == token.secret
    except Unauthenticated:
        return False


async def _token_file(access: Access, settings: CoordinatorSettings, scope: Scope) -> Token | None:
    """Make the token if its file is missing, as on the first start. One that was revoked or has expired stays so."""
    path, fresh = settings.dir / f"{scope}.token", access.mint()
    try:
        saved = Token.given(path)
    except Unauthenticated:
        saved = None
    names = (scope if number == 1 else f"{scope}-{number}" for number in itertools.count(1))
    while saved is None or saved.pin != fresh.pin:
        try:
            saved = await access.create(TokenSpec(name=next(names), scope=scope))
        except AlreadyExists:  # Another coordinator's, or one whose file was lost.
            continue
    token = Token(fresh.addresses, saved.pin, saved.secret)
    token.save(path)
    try:
        access.identify(token.digest)
    except Unauthenticated:
        return None
    return token
