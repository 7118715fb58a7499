// Filters, links to cases, and the theme.

const cases = [...document.querySelectorAll(".case")], filters = document.getElementById("filters");

async function draw(element) {
  const { packed } = element.dataset;
  if (!element.open || !packed) return;
  delete element.dataset.packed;
  const bytes = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
  const data = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
  element.append(caseBody(data, element.id));
}

function filter() {
  const { text, ...wanted } = Object.fromEntries(new FormData(filters));
  for (const element of cases) {
    const found = element.firstElementChild.textContent.toLowerCase().includes(text.toLowerCase());
    element.hidden = !found || Object.entries(wanted).some(([name, value]) => value && element.dataset[name] !== value);
  }
  document.getElementById("shown").textContent = `${cases.filter((element) => !element.hidden).length} of ${cases.length} shown`;
}

function follow(hash) {
  const target = cases.find((element) => `#${element.id}` === hash);
  if (!target) return;
  if (target.hidden) {
    filters.reset();
    filter();
  }
  target.open = true;
  draw(target).then(() => target.scrollIntoView());
  target.firstElementChild.focus();
}

for (const element of cases) element.addEventListener("toggle", () => draw(element));
filters.addEventListener("input", filter);
filters.addEventListener("submit", (event) => event.preventDefault());
addEventListener("hashchange", () => follow(location.hash));
addEventListener("click", (event) => event.target.closest("a")?.hash === location.hash && follow(location.hash));
document.getElementById("theme").addEventListener("click", () => {
  const { dataset } = document.documentElement;
  const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = dark ? "light" : "dark";
});
filter();
follow(location.hash);
if (cases.length === 1) cases[0].open = true;
