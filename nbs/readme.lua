-- What README.md needs beyond the landing page that it is made from.
if not quarto.doc.is_format("gfm") then
  return {}
end

-- It lies one folder above the notebook.
function Link(link)
  if not link.target:match("^%a+:") and not link.target:match("^#") then
    link.target = "nbs/" .. link.target
    return link
  end
end

function Image(image)
  return pandoc.Image(image.attributes["fig-alt"] or image.caption, image.src)
end

function Pandoc(document)
  document.blocks:insert(1, pandoc.BlockQuote(pandoc.Para(document.meta.description)))
  return document
end
