-- Pandoc keeps each formula's TeX beside its MathML. No page shows that, but the search would.
if not quarto.doc.is_format("html") or quarto.doc.is_format("gfm") then
  return {}
end

function Math(formula)
  local html = pandoc.write(pandoc.Pandoc(pandoc.Plain(formula)), "html", {html_math_method = "mathml"})
  return pandoc.RawInline("html", (html:gsub("<annotation .-</annotation>", "")))
end
