site_name: batchwire
strict: true
use_directory_urls: false
hooks: [scripts/site_pages.py]
validation: {omitted_files: warn, anchors: warn, unrecognized_links: warn, absolute_links: warn}

theme:
  name: material
  font: false
  palette: {primary: teal}
  features: [content.code.copy, navigation.sections, navigation.footer]

markdown_extensions:
  - tables
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # as on GitHub

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [client, server]
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - Overview: index.md
      - tutorial.md
      - local.md
      - troubleshooting.md
  - Guides:
      - classification.md
      - segmentation.md
      - detection.md
      - video.md
      - text.md
      - speech.md
      - buckets.md
      - mixing.md
      - frameworks.md
      - your-code.md
      - own-format.md
  - Porting:
      - caffe.md
      - flownet.md
      - lantern.md
      - predrnn.md
      - other-languages.md
  - A data node:
      - deployment.md
      - configuration.md
      - security.md
      - monitoring.md
      - load-testing.md
      - scaling.md
      - state.md
  - Reference:
      - loader.md
      - transforms.md
      - fields.md
      - formats.md
      - images.md
      - tables.md
      - detection-formats.md
      - containers.md
      - api.md
      - glossary.md
  - About:
      - guarantees.md
      - identity.md
      - performance.md
      - not-run.md
      - kernel.md
      - architecture.md
      - changelog.md
