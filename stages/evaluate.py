"""The `evaluate` stage: see semidet.stages.evaluate."""

from semidet.stages import run

if __name__ == "__main__":
    run("evaluate")
