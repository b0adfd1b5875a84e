"""The OpenAPI document describes each route's own body."""


def test_each_chat_route_documents_its_own_form_of_tool(server):
    """Schemas are keyed by class name, so two classes of one name would hide each other."""
    document = server.client.get("/openapi.json").json()

    def tool_fields(path):
        body = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]
        reference = body["schema"]["properties"]["tools"]["items"]["$ref"]
        return document["components"]["schemas"][reference.rpartition("/")[2]]["properties"]

    assert "function" in tool_fields("/v1/chat/completions")
    assert "namespace" in tool_fields("/v1/responses")
    assert "input_schema" in tool_fields("/v1/messages")
