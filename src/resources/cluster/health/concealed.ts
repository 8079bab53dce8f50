import type { Concealed } from '../../model/health-checks';

class Box<T> implements Concealed<T> {
  readonly #value: T;

  constructor(value: T) {
    this.#value = value;
  }

  get value(): T {
    return this.#value;
  }
}

export function conceal<T>(value: T): Concealed<T> {
  return new Box(value);
}
