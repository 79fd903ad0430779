
// Plays the `data-frame` groups of each `.player` in turn, ten a second. The buttons and the slider pause it.
for (const player of document.querySelectorAll(".player")) {
  const frames = player.querySelectorAll("[data-frame]"), slider = player.querySelector("input");
  const playButton = player.querySelector("[data-play]");
  let shown = 0, timer = null;

  const show = (index) => {
    frames[shown].setAttribute("display", "none");
    slider.value = shown = (index + frames.length) % frames.length;
    frames[shown].removeAttribute("display");
    player.querySelector("svg").setAttribute("viewBox", frames[shown].dataset.view);
    player.querySelector("output").textContent = frames[shown].dataset.frame;
  };
  const play = (isOn) => {
    clearInterval(timer);
    timer = isOn ? setInterval(() => show(shown + 1), 100) : null;
    playButton.textContent = isOn ? "Pause" : "Play";
  };
  const goTo = (index) => {
    play(false);
    show(index);
  };

  playButton.addEventListener("click", () => play(timer === null));
  slider.addEventListener("input", () => goTo(Number(slider.value)));
  for (const button of player.querySelectorAll("[data-step]")) {
    button.addEventListener("click", () => goTo(shown + Number(button.dataset.step)));
  }
  show(0);
  play(!matchMedia("(prefers-reduced-motion: reduce)").matches);
}
