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
    include-after-body: site.html
    grid:
      sidebar-width: 300px
      body-width: 860px
      margin-width: 200px

filters: [readme.lua, formulas.lua]
website:
  title: noverec_nb
  page-navigation: true
  search:
    location: sidebar
    type: overlay
  sidebar:
    style: docked
    collapse-level: 1
    contents:
      - section: Start
        contents:
          - text: Overview
            href: index.ipynb
          - auto: 00_start/*.ipynb
      - section: The course
        contents: 01_course/*.ipynb
      - section: Guides
        contents: 02_guides/*.ipynb
      - section: Catalogue of methods
        contents:
          - section: Scorers
            contents: 03_scorers/*.ipynb
          - section: Metrics
            contents: 04_metrics/*.ipynb
          - section: Re-rankers
            contents: 05_rerank/*.ipynb
          - section: Interactive recommendation
            contents: 06_interactive/*.ipynb
      - section: Studies
        contents: 07_studies/*.ipynb
      - section: Reference
        contents: 08_reference/*.ipynb
      - section: Appendix
        contents:
          - section: Building blocks and kernels
            contents: 09_core/*.ipynb
          - section: Files and splits
            contents: 10_data/*.ipynb
          - section: The pipeline
            contents: 11_pipeline/*.ipynb
          - section: Experiments
            contents: 12_experiment/*.ipynb
          - section: Searches
            contents: 13_search/*.ipynb
          - section: Saving
            contents: 14_store/*.ipynb
          - section: Serving
            contents: 15_serve/*.ipynb
          - section: Reports
            contents: 16_present/*.ipynb
          - section: Functions and commands
            contents: 17_api/*.ipynb
          - section: The book's own code
            contents: 18_book/*.ipynb
