import type { Mesh } from '../client/mesh';
import type { Environment } from '../util/environment';
import { messageOf } from '../util/errors';
import type { LinkerdClient } from './client';
import type { ControllerName, LinkerdConfig } from './config';
import { Controller } from './controller';
import { controllerTls, type Presented } from './controller-tls';
import { TapRegistry } from './tap/registry';

const contexts = new WeakMap<LinkerdClient | Mesh, LinkerdContext>();

/** What the parts of one LinkerdClient share. */
export class LinkerdContext {
  readonly taps = new TapRegistry();
  /** Unset if the identity controller has no address. */
  readonly identity: undefined;
  readonly dumps = new Map<string, () => unknown>();
  closed = false;
  private readonly controllers = new Map<ControllerName, Controller>();
  private readonly closers = new Set<() => unknown>();

  constructor(
    readonly config: LinkerdConfig,
    readonly env: Environment,
  ) {
    for (const kind of ['destination', 'policy', 'identity'] as const) {
      const controller = config.controllers[kind];
      if (!controller) continue;
      const { name } = controller;
      const own = (): Presented | undefined => (kind === 'identity' ? undefined : this.presented());
      const tls = name ? controllerTls(name, config.trustAnchors ?? '', own) : undefined;
      this.controllers.set(kind, new Controller(kind, controller, config.streams, env, tls));
    }
  }

  /** Undefined if it has no address. */
  controller(name: ControllerName): Controller | undefined {
    return this.controllers.get(name);
  }

  get allControllers(): Controller[] {
    return [...this.controllers.values()];
  }

  /** The client's `close` waits for what `close` returns. Call the result to take it back. */
  onClose(close: () => unknown): () => void {
    this.closers.add(close);
    return () => void this.closers.delete(close);
  }

  /** Adds `dump().linkerd[key]`. */
  addDump(key: string, describe: () => unknown): void {
    this.dumps.set(key, describe);
  }

  async close(): Promise<void> {
    this.closed = true;
    const closing = [...this.closers].map(async close => close());
    this.closers.clear();
    for (const controller of this.controllers.values()) controller.close();
    for (const outcome of await Promise.allSettled(closing)) {
      if (outcome.status === 'rejected')
        this.env.log.warn(`Closing the LinkerdClient: ${messageOf(outcome.reason)}`);
    }
  }

  /** Our certificate, if we have one that is valid. */
  private presented(): Presented | undefined {
    return undefined;
  }
}

export function bindContext(owner: LinkerdClient | Mesh, context: LinkerdContext): void {
  contexts.set(owner, context);
}

/** Of a client, or of its mesh. Throws a TypeError for anything else. */
export function contextOf(owner: LinkerdClient | Mesh): LinkerdContext {
  const context = contexts.get(owner);
  if (!context) throw new TypeError('`client` must be a LinkerdClient');
  return context;
}
