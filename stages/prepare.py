"""The `prepare` stage: see semidet.stages.prepare."""

from semidet.stages import run

if __name__ == "__main__":
    run("prepare")
