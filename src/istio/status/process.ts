// What one process or thread says of itself, to whichever of its pod's has the status ports.
import type { Server } from 'node:net';
import type { Mesh } from '../../client/mesh';
import type { ServedPort } from '../../inbound/served-port';
import { isObject } from '../../util/collections';
import { messageOf } from '../../util/errors';

/** The processes of the highest rank decide whether the pod is ready. */
export const RANKS = { idle: 0, client: 1, server: 2 } as const;

export interface State {
  readonly rank: number;
  /** Why it is not ready, if it is not. */
  readonly problem?: string | undefined;
  /** The version of Istio that it tells istiod. */
  readonly version?: string | undefined;
}

export function isState(value: unknown): value is State {
  if (!isObject(value)) return false;
  const { rank, problem = '', version = '' } = value;
  const isRank = Object.values<unknown>(RANKS).includes(rank);
  return isRank && typeof problem === 'string' && typeof version === 'string';
}

export class ProcessStatus {
  /** It hears that the rank may have risen. */
  onChange: (() => void) | undefined;
  private mesh: Mesh | undefined;
  /** As in a sidecar, a port that has been ready stays so, whatever the control plane sends later. */
  private readonly ports = new Map<Server, Promise<ServedPort> | 'ready'>();

  /** `join` makes the client, if nothing has. */
  constructor(readonly join: () => void) {}

  get isIdle(): boolean {
    return !this.mesh;
  }

  get isServing(): boolean {
    this.forgetClosed();
    return this.ports.size > 0;
  }

  joined(mesh: Mesh): void {
    this.mesh = mesh;
    this.changed();
  }

  serves(server: Server, port: Promise<ServedPort>): void {
    this.forgetClosed();
    this.ports.set(server, port);
    this.changed();
  }

  /** It waits for nothing outside the process, and never rejects. */
  async state(): Promise<State> {
    const { mesh } = this;
    if (!mesh) return { rank: RANKS.idle };
    const version = mesh.env.localMetadata?.ISTIO_VERSION;
    return {
      rank: this.isServing ? RANKS.server : RANKS.client,
      version: typeof version === 'string' ? version : undefined,
      problem: await this.findProblem(mesh).catch(messageOf),
    };
  }

  private async findProblem(mesh: Mesh): Promise<string | undefined> {
    const { waitsFor } = require('../provider') as typeof import('../provider');
    const problem = waitsFor(mesh);
    if (problem) return problem;
    for (const [server, port] of this.ports) {
      if (port === 'ready') continue;
      try {
        await (await port).ready({ signal: AbortSignal.abort() });
      } catch (error) {
        const isWaiting = (error as { code?: unknown }).code === 'WAIT_ABORTED';
        if (!isWaiting) throw error;
        return `port ${(await port).port} is waiting for its Listener, routes and certificates`;
      }
      if (this.ports.get(server) === port) this.ports.set(server, 'ready');
    }
    return undefined;
  }

  /** Whatever has caused the change must finish first. */
  private changed(): void {
    process.nextTick(() => this.onChange?.());
  }

  private forgetClosed(): void {
    for (const server of this.ports.keys()) if (!server.listening) this.ports.delete(server);
  }
}
