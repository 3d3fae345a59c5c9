for (const input of document.querySelectorAll(".slider input")) {
  const slider = input.closest(".slider");
  const frames = [...slider.querySelectorAll(".frame")];
  const showSelectedFrame = () => {
    const label = frames[input.valueAsNumber].querySelector("p").textContent;
    frames.forEach((frame, index) => (frame.hidden = index !== input.valueAsNumber));
    slider.querySelector("output").textContent = label;
    input.setAttribute("aria-valuetext", label);
  };
  input.addEventListener("input", showSelectedFrame);
  input.parentElement.hidden = false;
  slider.classList.add("sliding");
  showSelectedFrame();
}
