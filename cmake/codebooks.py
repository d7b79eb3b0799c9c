"""Writes the codebooks of GGUF's IQ types, and their licence, from the installed gguf package."""

import sys
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
from gguf import quants

# In the order of src/quant/formats/gguf_codebook.hpp.
TYPES = quants.IQ2_XXS, quants.IQ2_XS, quants.IQ2_S, quants.IQ3_XXS, quants.IQ3_S, quants.IQ1_S


def main(folder: Path) -> None:
    entries = []
    for kind in TYPES:
        kind.init_grid()
        levels = np.searchsorted(kind.grid_map, np.reshape(kind.grid, kind.grid_shape))
        entries += (levels << 4 * np.arange(levels.shape[1])).sum(1).tolist()
    licence = distribution("gguf").read_text("licenses/LICENSE")
    assert licence is not None, "the gguf package has no licence file"
    (folder / "ggml.LICENSE").write_text(licence)
    values = ", ".join(map(hex, entries))
    (folder / "codebooks.hpp.new").write_text(f"#define INSTRIDE_CODEBOOKS {values}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
