// Swagger UI takes any type with "json" in its name for one JSON value, and complains of NDJSON.
function showNdjsonAsText(ResponseBody, { React }) {
  return (props) => {
    const isNdjson = String(props.contentType).includes("ndjson");
    return React.createElement(ResponseBody, isNdjson ? { ...props, contentType: "text/plain" } : props);
  };
}

SwaggerUIBundle({
  url: "openapi.json",
  dom_id: "#routes",
  validatorUrl: null, // by default it would show the document to an outside validator
  defaultModelsExpandDepth: 0,
  plugins: [() => ({ wrapComponents: { responseBody: showNdjsonAsText } })],
});
