"""Records a step's operations once, fuses them into kernels, and replays them without Python."""
