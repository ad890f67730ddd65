// A video is a stack of stills, so that every copy shows the same frame and can be paused on any of them.
const FRAMES_A_SECOND = 16;
const SHORTEST_LOOP_SECONDS = 1;

for (const result of document.querySelectorAll(".result")) {
  const part = (selector) => result.querySelector(selector);
  const [exact, ...tiles] = result.querySelectorAll(".tile");
  const choices = tiles.filter((tile) => !tile.disabled);
  const frame = part(".player input");

  const showFrame = () => {
    if (!frame) return;
    for (const clip of result.querySelectorAll(".clip")) {
      [...clip.children].forEach((still, i) => (still.hidden = i !== frame.valueAsNumber));
    }
    part(".player output").textContent = `${frame.valueAsNumber + 1} / ${Number(frame.max) + 1}`;
  };

  const choose = (tile) => {
    for (const other of choices) other.setAttribute("aria-pressed", other === tile);
    part(".before").replaceChildren(exact.querySelector(".clip").cloneNode(true));
    part(".after").replaceChildren(tile.querySelector(".clip").cloneNode(true));
    part(".difference").replaceChildren(tile.querySelector("template").content.cloneNode(true));
    part(".chosen").textContent = tile.dataset.name;
    part(".viewer").hidden = false;
    showFrame();
  };

  for (const tile of choices) tile.onclick = () => choose(tile);
  if (choices.length) choose(choices[0]);
  part(".wipe input").oninput = (event) => part(".wipe").style.setProperty("--split", `${event.target.value}%`);

  if (frame) {
    const length = Number(frame.max) + 1;
    let playing = true;
    const play = (on) => {
      playing = on;
      part(".player button").textContent = on ? "Pause" : "Play";
    };
    part(".player button").onclick = () => play(!playing);
    frame.oninput = () => {
      play(false);
      showFrame();
    };
    setInterval(() => {
      const { top, bottom } = result.getBoundingClientRect();
      if (!playing || bottom < 0 || top > innerHeight) return;
      frame.value = (frame.valueAsNumber + 1) % length;
      showFrame();
    }, 1000 * Math.max(1 / FRAMES_A_SECOND, SHORTEST_LOOP_SECONDS / length));
    showFrame();
  }
}
