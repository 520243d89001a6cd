site_name: mlmap
site_description: Maximum-likelihood and MAP estimation for any likelihood
theme:
  name: material
  font: false
  features: [content.code.copy]
markdown_extensions: [tables, pymdownx.superfences, pymdownx.highlight]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: { warnings: false }
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            show_root_heading: true
            show_source: false
nav:
  - Quick start: index.md
  - Writing a likelihood: likelihoods.md
  - Regression: regression.md
  - Priors: priors.md
  - Verdicts: verdicts.md
  - Uncertainty: uncertainty.md
  - Scale: scale.md
  - Saving, plots and scikit-learn: tools.md
  - Beyond regression:
      - Conditional random fields: models/crf.md
      - Energy-based models: models/energy.md
      - PCA: models/pca.md
      - Mixtures: models/mixture.md
  - Coming from other tools: migration.md
  - Accuracy and speed: benchmarks.md
  - Limits: limits.md
  - Architecture: architecture.md
  - API reference: api.md
