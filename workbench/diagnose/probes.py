"""The texts that diagnoses run a model on."""

from workbench.files.source import packaged


def probe(name: str) -> str:
    """One of data/probes, or "rights": the start of the Universal Declaration, which the specimens know."""
    if name == "rights":
        return "\n".join(packaged("data/udhr/eng.txt").read_text("utf-8").splitlines()[2:4])
    return packaged(f"data/probes/{name}.txt").read_text("utf-8").removesuffix("\n")


def openings(count: int = 20) -> list[str]:
    """The first words of long paragraphs of the specimens' training text, a language at a time."""
    documents = [
        [line for line in path.read_text("utf-8").splitlines() if len(line.encode()) > 150]
        for path in sorted(packaged("data/udhr").glob("*.txt"))
    ]
    paragraphs = [paragraph for nth in zip(*documents, strict=False) for paragraph in nth]
    # Chinese and Japanese have no spaces to cut at, and say more in a character.
    return [text[:40].rpartition(" ")[0] or text[:12] for text in paragraphs[:count]]
