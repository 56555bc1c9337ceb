# Dependencies only: `mlflow run` imports logitlab from the checkout's src/. A test checks that the
# pip list equals `project.dependencies` in pyproject.toml.
name: logitlab
channels:
  - conda-forge
dependencies:
  - python=3.14
  - pip
  - pip:
      - filelock>=4.7,<5
      - gitpython<3.3
      - hydra-core==1.3.8
      - jinja2>=3.1,<4
      - joblib>=1.6,<2
      - matplotlib>=3.11,<4
      - mlflow==3.19.0
      - narwhals>=2.31,<3
      - numpy>=2.5,<2.6
      - pandas>=3.1,<4
      - polars>=2.2,<3
      - pyarrow>=26
      - pydantic>=2.14,<3
      - pyreadstat>=1.3,<2
      - python-calamine>=0.12,<1
      - rich>=15,<16
      - scikit-learn>=1.10,<2
      - scipy>=1.18,<2
      - tensorflow>=2.22,<3
      - threadpoolctl>=3.8,<4
