// Follows each link that matches the selector in a view, and tells which cases it opens.
async ([view, selector]) => {
  const all = (wanted) => [...document.querySelectorAll(wanted)];
  const go = (href) =>
    new Promise((done) => {
      if (new URL(href, location).href === location.href) return done();
      addEventListener("hashchange", done, { once: true });
      location.href = href;
    });
  await go(`#view=${view}`);
  all("#view details").forEach((details) => details.reveal());
  const links = all(selector).map((link) => ({
    href: link.href,
    text: link.textContent.trim(),
    label: link.getAttribute("aria-label"),
    group: link.closest("details")?.querySelector("summary").textContent ?? "",
  }));
  for (const link of links) {
    await go(link.href);
    link.ids = all(".case .name > code").map((name) => name.textContent);
    delete link.href;
  }
  return links;
}
