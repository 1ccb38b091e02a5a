"""The `refit` stage: see semidet.stages.refit."""

from semidet.stages import run

if __name__ == "__main__":
    run("refit")
