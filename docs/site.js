// The search takes a leading dash to mean "not", so a flag such as --grace would find nothing.
document.querySelector(".md-search__input").addEventListener("input", ({ target }) => {
  target.value = target.value.replace(/(^|\s)-+/g, "$1");
});
