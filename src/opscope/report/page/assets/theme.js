// The colours of page.css, for what is drawn by script.

const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
const painters = [];
let theme;

function setTheme(isDark) {
  document.documentElement.dataset.theme = isDark ? "dark" : "light";
  const style = getComputedStyle(document.documentElement);
  const colour = (name) => style.getPropertyValue(`--${name}`).trim();
  const names = ["card", "text", "faint", "line", "accent", "bad", "warn", "good", "muted"];
  theme = Object.fromEntries(names.map((name) => [name, colour(name)]));
  theme.palette = colour("palette").split(" ");
  theme.heat = colour("heat").split(" ");
  theme.isDark = isDark;
  for (const paint of painters) paint();
}

// Takes each thing's tone or null, and gives the untoned ones the palette's colours in turn.
function coloursOf(tones) {
  let next = 0;
  return tones.map((tone) => theme[tone] ?? theme.palette[next++ % theme.palette.length]);
}

// The colour of text on a fill. The greys are near the card's colour, and all others far from it.
function inkOn(fill) {
  return fill === theme.muted || fill === theme.line ? theme.text : theme.card;
}
