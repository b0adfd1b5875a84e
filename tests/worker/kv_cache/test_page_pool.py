from worker.kv_cache.page_pool import PagePool


def test_the_least_recently_used_page_is_evicted():
    pool = PagePool(2)
    pages = {key: pool.allocate() for key in ("a", "b")}
    for key, page in pages.items():
        pool.publish(page, key)
        pool.release(page)
    pool.share(pages["a"])
    pool.release(pages["a"])
    assert pool.allocate() == pages["b"]
    assert pool.find("a") == pages["a"]
    assert pool.find("b") is None
