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
    const shown = [...element.firstElementChild.querySelectorAll(":scope > :not(.printed)")].map((part) => part.textContent);
    const searched = `${shown.join(" ")} ${element.dataset.searched}`.toLowerCase();
    const found = text.toLowerCase().split(/\s+/).every((word) => searched.includes(word));
    const fits = ([name, value]) => !value || (value === "did not pass" ? element.dataset.verdict !== "pass" : element.dataset[name] === value);
    element.hidden = !found || !Object.entries(wanted).every(fits);
  }
  const shown = `${cases.filter((element) => !element.hidden).length} of ${cases.length} shown`, notice = document.getElementById("filtered");
  const active = Object.entries({ search: text, ...wanted }).filter(([, value]) => value).map((pair) => pair.join(": "));
  document.getElementById("shown").textContent = shown;
  notice.textContent = `This list is filtered (${active.join(", ")}): ${shown}.`;
  notice.hidden = !active.length;
}

function follow(hash) {
  const target = cases.find((element) => `#${element.id}` === hash);
  const notice = document.getElementById("unknown-case");
  notice.hidden = Boolean(target) || !hash.startsWith("#case-");
  if (!notice.hidden) notice.scrollIntoView();
  if (!target) return;
  if (target.hidden) {
    filters.reset();
    filter();
  }
  target.open = true;
  draw(target).then(() => target.scrollIntoView());
  target.firstElementChild.focus();
}

async function copy(button) {
  const command = button.previousElementSibling;
  getSelection().selectAllChildren(command);
  // A page from a plain http address has no clipboard. The command is then selected, for the reader to copy.
  const copied = await navigator.clipboard?.writeText(command.textContent).then(() => true, () => false);
  button.textContent = copied ? "Copied" : "Selected";
}

for (const element of cases) element.addEventListener("toggle", () => draw(element));
filters.addEventListener("input", filter);
filters.addEventListener("submit", (event) => event.preventDefault());
addEventListener("click", (event) => event.target.matches(".command button") && copy(event.target));
// After Back, the browser puts the filters' values back without an event of theirs.
for (const kind of ["pageshow", "popstate"]) addEventListener(kind, () => setTimeout(filter));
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
