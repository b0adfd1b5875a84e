// By default it would show the document to an outside validator.
SwaggerUIBundle({ url: "openapi.json", dom_id: "#routes", validatorUrl: null, defaultModelsExpandDepth: 0 });
