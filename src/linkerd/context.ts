import type { Environment } from '../util/environment';
import { messageOf } from '../util/errors';
import type { ControllerName, LinkerdConfig } from './config';
import { Controller } from './controller';
import { ControllerTls } from './dial';
import { createIdentity, type Identity } from './identity';
import { TapRegistry } from './tap/registry';

/** What the parts of one LinkerdClient share. */
export class LinkerdContext {
  readonly taps = new TapRegistry();
  /** It is unset if the identity controller has no address. */
  readonly identity: Identity | undefined;
  readonly dumps = new Map<string, () => unknown>();
  closed = false;
  private readonly controllers = new Map<ControllerName, Controller>();
  private readonly closers = new Set<() => unknown>();

  constructor(
    readonly config: LinkerdConfig,
    readonly env: Environment,
  ) {
    const issuer = (): Controller => this.controllers.get('identity') as Controller;
    const identity = (this.identity =
      config.identity && createIdentity(config.identity, issuer, env));
    if (identity) this.addDump('identity', () => identity.describe());
    const { trustAnchors = '' } = config;
    for (const kind of ['destination', 'policy', 'identity'] as const) {
      const controller = config.controllers[kind];
      if (!controller) continue;
      const { name } = controller;
      const issuesIdentity = kind === 'identity';
      const tls = name
        ? () => new ControllerTls({ name, trustAnchors, identity, issuesIdentity })
        : undefined;
      this.controllers.set(kind, new Controller(kind, controller, config.streams, env, tls));
    }
  }

  /** Returns undefined if it has no address. */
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
    this.identity?.close();
    const closing = [...this.closers].map(close => new Promise(resolve => resolve(close())));
    this.closers.clear();
    for (const controller of this.controllers.values()) controller.close();
    for (const outcome of await Promise.allSettled(closing)) {
      if (outcome.status === 'rejected')
        this.env.log.warn(`Closing the LinkerdClient: ${messageOf(outcome.reason)}`);
    }
  }
}
