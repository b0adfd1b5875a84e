// This module keeps JSON in the browser's storage. It never throws, even if the storage is full, is
// turned off, or holds something that is not JSON.

// Servers behind one proxy share an origin, so every key names the page's path.
export const PREFIX = `tokenwell ${location.pathname}`;

class JsonStorage {
  // `getStorage` is a function, because with storage turned off even `window.localStorage` throws.
  constructor(getStorage) {
    this.getStorage = getStorage;
  }

  read(key) {
    return tryOr(() => JSON.parse(this.getStorage().getItem(key)), null);
  }

  // Returns true if the value was stored.
  write(key, value) {
    return tryOr(() => {
      this.getStorage().setItem(key, JSON.stringify(value));
      return true;
    }, false);
  }

  remove(key) {
    tryOr(() => this.getStorage().removeItem(key));
  }

  keys() {
    return tryOr(() => Object.keys(this.getStorage()), []);
  }
}

function tryOr(action, fallback) {
  try {
    return action();
  } catch {
    return fallback;
  }
}

export const sharedStorage = new JsonStorage(() => localStorage);
export const tabStorage = new JsonStorage(() => sessionStorage);

// Returns a random id. It cannot use `crypto.randomUUID`, which does not exist on plain HTTP.
export function newId() {
  const [number] = crypto.getRandomValues(new BigUint64Array(1));
  return number.toString(36);
}
