# What jobs run in under `snakemake --sdm conda`. They are lent Trunkline itself, and each version
# here gives way to the one that is installed beside Snakemake.
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pip:
      - torch==2.13.0
      - accelerate==1.16.0
      - beautifulsoup4==4.15.0
      - datasets==5.2.0
      - filelock==4.7.0
      - huggingface_hub==2.8.0
      - matplotlib==3.11.2
      - matplotlib-fontja==1.1.0
      - numpy==2.4.6
      - nvidia-ml-py==13.620.70
      - openpyxl==3.1.5
      - pandas==3.1.2
      - peft==0.22.0
      - psutil==7.2.2
      - pydantic==2.14.4
      - pylatexenc==2.11
      - PyYAML==6.0.5
      - rich==15.0.0
      - safetensors==0.8.0
      - scipy==1.17.1
      - seaborn==0.13.2
      - tokenizers==0.23.3
      - transformers==5.27.1
      - typer==0.29.5
      - backports.zstd; python_version < '3.14'
      - google-crc32c==1.9.1
      - tensorboard==2.22.0
      - lm_eval==0.4.13
      - trl==1.7.0
