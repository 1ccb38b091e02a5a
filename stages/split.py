"""The `split` stage: see semidet.stages.split."""

from semidet.stages import run

if __name__ == "__main__":
    run("split")
