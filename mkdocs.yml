site_name: trajstore
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false  # Otherwise each page loads fonts from Google.
  features: [content.code.copy, navigation.sections, navigation.footer, search.highlight]

plugins: [search]

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

# `mkdocs build --strict` fails on each of these.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start: [index.md, robot-walk.md, rl-walk.md]
  - Get data in: [storing.md, recording.md, cameras.md, signals.md, importing.md, bags.md, formats.md]
  - Look and curate: [reading.md, viewer.md, editing.md, preprocessing.md, exporting.md]
  - Train:
      [training.md, sampling.md, statistics.md, lerobot.md, openpi.md, cotraining.md, replay.md, recipes.md, torchrl.md]
  - Scale up: [buckets.md, ray.md, durability.md]
  - Reference: [api.md, cli.md, format.md, benchmarks.md, figures.md, architecture.md]
