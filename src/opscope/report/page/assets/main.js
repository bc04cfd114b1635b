// The header's controls, and drawing the cards.

const byId = (id) => document.getElementById(id);

async function copy(text, button) {
  const label = button.textContent;
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // A page that is served over plain HTTP has no clipboard API.
    const field = document.body.appendChild(made("textarea", { value: text, className: "tip" }));
    field.select();
    document.execCommand("copy");
    field.remove();
  }
  if (label === "Copied") return;
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = label), 1200);
}

function namesIn(card) {
  if (card.type === "Timeline") return card.labels.map(([, name]) => name);
  if (card.type === "Icicle") return card.nodes.map((node) => node.name);
  if (card.type === "Chart") return card.series.flatMap((series) => series.names);
  return card.names ?? [];
}

function startHeader(names) {
  const search = byId("search");
  const matches = () => (focus.words.length ? names.filter(matchesSearch) : []);
  let typing;
  const read = () => setFocus({ name: null, words: search.value.toLowerCase().split(/\s+/).filter(Boolean) });
  search.oninput = () => {
    clearTimeout(typing);
    typing = setTimeout(read, 120);
  };
  // Enter steps through the matches, from the exact one if there is one.
  search.onkeydown = ({ key }) => {
    if (key !== "Enter") return;
    const last = focus.name;
    clearTimeout(typing);
    read();
    const found = matches();
    const first = Math.max(0, found.indexOf(search.value.trim()));
    select(found[found.includes(last) ? (found.indexOf(last) + 1) % found.length : first]);
  };
  byId("copy").onclick = () => copy(focus.name, byId("copy"));
  byId("clear").onclick = () => setFocus({ name: null });
  byId("theme").onclick = () => setTheme(!theme.isDark);
  follow(() => {
    const count = matches().length;
    byId("matches").value = focus.words.length ? `${count.toLocaleString("en")} ${count === 1 ? "name" : "names"}` : "";
    byId("selected").textContent = focus.name ?? "";
    byId("hint").hidden = Boolean(focus.name);
    for (const id of ["selected", "copy", "clear"]) byId(id).hidden = !focus.name;
    for (const remark of document.querySelectorAll(".remarks [data-name]")) {
      remark.classList.toggle("selected", remark.dataset.name === focus.name);
    }
  });
}

function startPointerAndKeys() {
  document.addEventListener("click", ({ target }) => {
    if (target.matches(".command button")) copy(target.previousElementSibling.textContent, target);
    else if (!target.closest("button")) select(target.closest("tr, li")?.dataset.name);
  });
  document.addEventListener("keydown", (event) => {
    if (event.key === "Enter") select(event.target.dataset?.name);
    if (event.key === "Escape") setFocus({ name: null });
    if (event.key === "/" && event.target !== byId("search")) {
      event.preventDefault();
      byId("search").focus();
    }
  });
}

// A narrow card with no neighbour takes the whole row.
function fillRows(cards) {
  let alone = null;
  for (const figure of [...cards.children, null]) {
    const isNarrow = figure && !figure.classList.contains("wide");
    if (!isNarrow) alone?.classList.add("wide");
    alone = isNarrow && !alone ? figure : null;
  }
}

function start() {
  setTheme(systemIsDark.matches);
  systemIsDark.onchange = () => setTheme(systemIsDark.matches);
  document.querySelectorAll(".cards").forEach(fillRows);
  document.querySelectorAll("table").forEach(enliven);
  const drawings = [...document.querySelectorAll(".drawing")].map((element) => {
    const card = JSON.parse(element.nextElementSibling.textContent);
    return { element, card, names: namesIn(card) };
  });
  const listed = [...document.querySelectorAll("[data-name]")].map((element) => element.dataset.name);
  startHeader([...new Set([...listed, ...drawings.flatMap((drawing) => drawing.names)])].filter(Boolean));
  startPointerAndKeys();
  // plotly comes after this script, as it takes the longest to load.
  document.addEventListener("DOMContentLoaded", () => {
    for (const { element, card, names } of drawings) {
      drawSoon(element, () => (card.type === "Timeline" ? new Timeline(element, card) : drawChart(element, card, names)));
    }
    // The head is never in view, so this comes last.
    drawSoon(document.head, () => (document.body.dataset.ready = ""));
    drawUntil(EAGER_MS);
  });
  addEventListener("beforeprint", () => drawUntil(Infinity));
}

start();
