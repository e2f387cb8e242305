// The API key, asked for when the server wants one. It is kept for this tab only.

const form = document.getElementById("unlock");

form.addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", form.elements.key.value.trim().replace(/[^!-~]/g, "?"));
  form.reset();
});

export async function fetchWithKey(path, request) {
  const key = sessionStorage.getItem("key");
  const headers = { ...request.headers, ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...request, headers });
  form.hidden = response.status !== 401;
  return response;
}
