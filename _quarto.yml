# nbdev wants nbs/nbdev.yml to exist. It holds only hosted addresses and a title, so it is not read here.
project:
  type: website
  output-dir: _docs

format:
  html:
    theme: [default, site.scss]
    toc: true
    html-math-method: mathml # Browsers draw it themselves, so formulas need no network.
    highlight-style: a11y
    grid:
      sidebar-width: 300px
      body-width: 860px
      margin-width: 200px

filters: [readme.lua]

website:
  title: noverec_nb
  page-navigation: true
  search:
    location: sidebar
    type: overlay
  sidebar:
    style: docked
    collapse-level: 2
    contents:
      - section: Start
        contents:
          - text: Overview
            href: index.ipynb
          - auto: 00_start/*.ipynb
      - section: Guides
        contents: 10_guides/*.ipynb
      - section: Concepts and methods
        contents:
          - section: Building blocks
            contents: 01_core/*.ipynb
          - section: Data and splits
            contents: 02_data/*.ipynb
          - section: Scorers
            contents: 03_scorers/*.ipynb
          - section: Metrics
            contents: 04_metrics/*.ipynb
          - section: Re-rankers
            contents: 05_rerank/*.ipynb
          - section: The pipeline
            contents: 06_pipeline/*.ipynb
          - section: Experiments
            contents: 07_experiment/*.ipynb
          - section: Interactive recommendation
            contents: 08_interactive/*.ipynb
          - section: Reports and commands
            contents: 09_present/*.ipynb
      - section: Studies
        contents: 11_studies/*.ipynb
      - section: Reference
        contents: 12_reference/*.ipynb
