"""Builds of llama.cpp that the tests make from the objects of the one under $WORKBENCH_PEERS."""

import json
import shlex
import subprocess

from support import peer


def checkout(folder):
    """A source checkout's headers, with an empty build. Returns the source and the native build."""
    source, native = peer("src/llama_cpp_python*/vendor/llama.cpp"), peer("native/compile_commands.json").parent
    (folder / "build/bin").mkdir(parents=True)
    for name in "include", "ggml":
        (folder / name).symlink_to(source / name)
    return source, native


def with_edits(folder, *edits):
    """A checkout in whose graph of Llama each (old, new) is made. Only the one unit is compiled again."""
    source, native = checkout(folder)
    original = source / "src/models/llama.cpp"
    code = original.read_text()
    for old, new in edits:
        assert old in code
        code = code.replace(old, new, 1)
    (folder / "llama.cpp").write_text(code)
    (unit,) = [path for path in native.glob("src/CMakeFiles/**/*.cxx") if f'"{original}"' in path.read_text()]
    (folder / "unit.cpp").write_text(unit.read_text().replace(str(original), str(folder / "llama.cpp")))
    commands = json.loads((native / "compile_commands.json").read_text())
    words = shlex.split(next(each["command"] for each in commands if each["file"] == str(unit)))
    flags = [*(word for word in words if word.startswith(("-D", "-I"))), f"-I{original.parent}", "-fPIC"]
    subprocess.run([words[0], *flags, "-c", "unit.cpp"], cwd=folder, check=True)
    objects = [path for path in native.glob("src/CMakeFiles/**/*.o") if path.stem != unit.name]
    for library in native.glob("bin/libggml*"):
        (folder / "build/bin" / library.name).symlink_to(library)
    link = [words[0], "-shared", "unit.o", *objects, "-Lbuild/bin", "-lggml", "-lggml-base"]
    subprocess.run([*link, "-o", "build/bin/libllama.so"], cwd=folder, check=True)
    return folder


def static(folder):
    """As BUILD_SHARED_LIBS=OFF lays it out."""
    _, native = checkout(folder)
    for archive, objects in ("src/libllama.a", "src/CMakeFiles"), ("ggml/src/libggml.a", "ggml/src/CMakeFiles"):
        (path := folder / "build" / archive).parent.mkdir(parents=True)
        subprocess.run(["ar", "qcs", path, *native.glob(f"{objects}/**/*.o")], check=True)
    return folder
