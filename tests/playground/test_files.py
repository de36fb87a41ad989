"""How the page's files are served."""

from tests.support.http import serving


def test_only_the_pages_own_files_are_open_and_they_come_with_a_strict_policy(scripted_model):
    with serving(scripted_model(), api_key="secret") as api:
        page, module = api.http.get("/"), api.http.get("/playground/main.js")
        assert page.headers["content-type"].startswith("text/html")
        assert module.headers["content-type"].startswith("text/javascript")
        policy = page.headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
        assert api.http.get("/", headers={"if-none-match": page.headers["etag"]}).status_code == 304
        for path in ("/playground/routes.py", "/playground/..%2Froutes.py", "/playground/%2e%2e/v1/models"):
            assert api.http.get(path).status_code == 401
            assert api.http.get(path, headers={"x-api-key": "secret"}).status_code == 404
