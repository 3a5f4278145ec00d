# micromamba create -f environment.yml, from this folder.
name: gguf-workbench
channels:
  - conda-forge
dependencies:
  - python>=3.11,<3.14
  - c-compiler
  - pip
  - pytorch-cpu>=2.11  # for a GPU, use pytorch-gpu
  - huggingface_hub
  - ipywidgets
  - jupyterlab
  - lazy-loader
  - matplotlib-base
  - more-itertools
  - nbconvert-core
  - pandas
  - platformdirs
  - psutil
  - pydantic
  - regex
  - safetensors
  - tqdm
  - typer
  - pip:
      - .
