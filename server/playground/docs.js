// This script sets up Swagger UI on the /docs page.

// Swagger UI parses any content type with "json" in its name as one JSON value, which fails for NDJSON.
function showNdjsonAsText(ResponseBody, { React }) {
  return (props) => {
    const isNdjson = String(props.contentType).includes("ndjson");
    return React.createElement(ResponseBody, isNdjson ? { ...props, contentType: "text/plain" } : props);
  };
}

SwaggerUIBundle({
  url: "openapi.json",
  dom_id: "#routes",
  validatorUrl: null, // By default, Swagger UI sends the document to an external validator.
  defaultModelsExpandDepth: 0,
  plugins: [() => ({ wrapComponents: { responseBody: showNdjsonAsText } })],
});
