// JSON in the browser's storage, which may be full, turned off, or hold something else.

// Servers behind one proxy share an origin, so every key names the page's path.
export const PREFIX = `tokenwell ${location.pathname}`;

class JsonStorage {
  // `area` is a function, because with storage turned off even `window.localStorage` throws.
  constructor(area) {
    this.area = area;
  }

  read(key) {
    return attempt(() => JSON.parse(this.area().getItem(key)), null);
  }

  // Returns true if the value was stored.
  write(key, value) {
    return attempt(() => {
      this.area().setItem(key, JSON.stringify(value));
      return true;
    }, false);
  }

  remove(key) {
    attempt(() => this.area().removeItem(key));
  }

  keys() {
    return attempt(() => Object.keys(this.area()), []);
  }
}

function attempt(action, otherwise) {
  try {
    return action();
  } catch {
    return otherwise;
  }
}

export const sharedStorage = new JsonStorage(() => localStorage);
export const tabStorage = new JsonStorage(() => sessionStorage);

// `crypto.randomUUID` does not exist on plain HTTP.
export function newId() {
  const [number] = crypto.getRandomValues(new BigUint64Array(1));
  return number.toString(36);
}
