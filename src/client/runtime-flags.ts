import { isDeepStrictEqual } from 'node:util';
import type { RuntimeValue } from '../resources/model/runtime';
import { booleanOf, fractionOf } from '../resources/runtime';
import { XdsError } from '../util/errors';
import { Watch } from '../watchers/watch';
import type { Mesh } from './mesh';
import { LayeredRuntime } from './runtime';

/** The values of the bootstrap's runtime layers, of which a later one overrides an earlier. */
export interface RuntimeFlags {
  /** The key's value now, or undefined if no layer has it. */
  get(key: string): RuntimeValue | undefined;
  /**
   * A boolean's value, or for a percentage or a fraction a fresh random draw. If the key has none
   * of these, it is `otherwise`, which is false by default.
   */
  enabled(key: string, otherwise?: boolean): boolean;
  /** Watches the key's value, from the time that `ready` resolves. */
  watch(key: string): Watch<RuntimeValue>;
  /** Resolves once every RTDS layer has had its first answer, or its fetch timeout has passed. */
  ready(): Promise<void>;
}

/** @internal */
export function createFlags(mesh: Mesh): RuntimeFlags {
  const runtime = mesh.runtime ?? new LayeredRuntime([], mesh);
  runtime.start();
  const get = (key: string): RuntimeValue | undefined => runtime.snapshot.get(checked(key));
  return {
    get,
    enabled(key, otherwise = false) {
      const value = get(key);
      const fraction = fractionOf(value);
      if (fraction === undefined) return booleanOf(value) ?? otherwise;
      return mesh.env.random() < fraction;
    },
    watch: key => new KeyWatch(assertOpen(mesh), runtime, checked(key)),
    ready: () => whenSettled(mesh, runtime),
  };
}

function checked(key: string): string {
  if (typeof key !== 'string' || !key) throw new TypeError('The key must be a non-empty string');
  return key;
}

function assertOpen(mesh: Mesh): Mesh {
  void mesh.resources;
  return mesh;
}

function whenSettled(mesh: Mesh, runtime: LayeredRuntime): Promise<void> {
  return new Promise((resolve, reject) => {
    assertOpen(mesh);
    if (runtime.settled) return resolve();
    const following = runtime.follow(() => {
      if (!runtime.settled) return;
      resolve();
      wait.close();
    });
    // As a watch, it keeps the process alive, and hears if the client closes.
    const wait = {
      close(): void {
        following.cancel();
        mesh.closed(wait);
        reject(new XdsError('CLIENT_CLOSED', 'The XdsClient was closed'));
      },
    };
    mesh.opened(wait);
  });
}

class KeyWatch extends Watch<RuntimeValue> {
  readonly #key: string;
  readonly #following: { cancel(): void };
  #value: RuntimeValue | undefined;

  constructor(mesh: Mesh, runtime: LayeredRuntime, key: string) {
    super(mesh);
    this.#key = key;
    const look = (): void => {
      const value = runtime.snapshot.get(key);
      if (!runtime.settled || isDeepStrictEqual(value, this.#value)) return;
      this.#value = value;
      if (value === undefined) this.announceRemoval(key);
      else this.announce(value, key);
    };
    this.#following = runtime.follow(look);
    queueMicrotask(look);
  }

  protected current(): Iterable<[string, RuntimeValue]> {
    return this.#value === undefined ? [] : [[this.#key, this.#value]];
  }

  protected stop(): void {
    this.#following.cancel();
  }
}
