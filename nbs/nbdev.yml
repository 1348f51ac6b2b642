project:
  output-dir: _docs

website:
  title: "noverec_nb"
  site-url: "/"
  description: "More novelty and diversity in recommendations, at a measured cost in accuracy"
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
