"""The `pseudo_label` stage: see semidet.stages.pseudo_label."""

from semidet.stages import run

if __name__ == "__main__":
    run("pseudo_label")
