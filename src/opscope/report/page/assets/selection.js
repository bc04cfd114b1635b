// What every view follows: the selected name, and the words in the search box.

const focus = { name: null, words: [] };
const followers = [];

function follow(follower) {
  followers.push(follower);
}

function setFocus(change) {
  Object.assign(focus, change);
  for (const follower of followers) follower();
}

// Choosing what is selected lets go of it.
function select(name) {
  if (name) setFocus({ name: name === focus.name ? null : name });
}

function isInside(inner, outer) {
  return inner.startsWith(outer) && ".#/@".includes(inner[outer.length] ?? "?");
}

function matchesSearch(text) {
  const lower = text.toLowerCase();
  return focus.words.every((word) => lower.includes(word));
}

// Returns which of a view's names stand out, or null if all should look as usual. A view that has
// neither the selection nor its parts marks the nearest thing that holds it.
function spotlight(names) {
  const known = [...new Set(names)].filter(Boolean);
  let lit = [];
  if (focus.name) {
    lit = known.filter((name) => name === focus.name || isInside(name, focus.name));
    if (!lit.length) lit = nearestHolder(known);
  } else if (focus.words.length) {
    lit = known.filter(matchesSearch);
  }
  return lit.length ? new Set(lit) : null;
}

function nearestHolder(names) {
  const holders = names.filter((name) => name === focus.name || isInside(focus.name, name));
  return holders.sort((a, b) => b.length - a.length).slice(0, 1);
}
