import type { Listener } from '../resources/model/routes';
import { ListenerType } from '../resources/types';
import { XdsError } from '../util/errors';
import { quote } from '../util/text';
import { Link } from '../watchers/graph/routes-link';
import { Generation, type GenerationOwner } from './generation';

export interface ListenerOwner extends Omit<GenerationOwner, 'changed'> {
  /** What served before, if anything did, is over. `error` says why nothing replaces it. */
  replaced(error: XdsError | undefined): void;
  /** A newer Listener has arrived, and must wait for its routes or certificates. */
  startedWarming(): void;
}

/** Follows the Listener of one address, and warms each version before it serves. */
export class ListenerWatch {
  serving: Generation | undefined;
  warming: Generation | undefined;
  private readonly link: Link<Listener>;
  private fault: string | undefined;
  private failure: string | undefined;
  private due = false;
  private closed = false;

  constructor(
    name: string,
    private readonly address: string,
    private readonly owner: ListenerOwner,
  ) {
    const { resources } = owner.mesh;
    this.link = new Link(ListenerType, name, undefined, { resources, changed: this.changed });
    this.changed();
  }

  close(): void {
    if (this.closed) return;
    this.closed = true;
    this.link.cancel();
    this.warming?.release();
    this.serving?.release();
    this.warming = this.serving = undefined;
  }

  /** All the changes of one response are taken together. */
  private readonly changed = (): void => {
    if (this.due) return;
    this.due = true;
    queueMicrotask(() => {
      this.due = false;
      if (!this.closed) this.update();
    });
  };

  private update(): void {
    const { value, error, name } = this.link;
    if (!value) return error && this.fail(error);
    const listener = value.socket;
    if (
      !listener?.address ||
      ![this.address, this.address.replace(/\d+$/, '0')].includes(listener.address)
    ) {
      const problem = listener?.address
        ? `has the address ${listener.address}`
        : 'is not for a server';
      return this.fail(new XdsError('LISTENER_MISMATCH', `Listener ${quote(name)} ${problem}`));
    }
    if (listener !== (this.warming ?? this.serving)?.listener) {
      const { owner, warming } = this;
      this.warming = new Generation(listener, {
        mesh: owner.mesh,
        secured: socket => owner.secured(socket),
        failed: reason => owner.failed(reason),
        changed: this.changed,
      });
      warming?.release();
      if (this.serving) this.serving.superseded = true;
      if (!this.warming.warm) owner.startedWarming();
    }
    if (this.warming?.warm) this.replace(this.warming, undefined);
    this.reportFault();
  }

  private fail(error: XdsError): void {
    this.warming?.release();
    this.warming = undefined;
    if (error.message !== this.failure) this.replace(undefined, error);
  }

  private replace(next: Generation | undefined, error: XdsError | undefined): void {
    const old = this.serving;
    this.serving = next;
    this.warming = undefined;
    this.failure = error?.message;
    this.owner.replaced(error);
    old?.release();
  }

  /** gRFC A36 asks for a warning when calls are sure to fail, and another when that is over. */
  private reportFault(): void {
    const fault = this.serving?.fault;
    if (!this.serving || fault === this.fault) return;
    this.fault = fault;
    const message = fault
      ? `The server on ${this.address} will fail calls: ${fault}`
      : `The routes of the server on ${this.address} are in order again`;
    const { log } = this.owner.mesh;
    log.forget(message);
    log.warn(message);
  }
}
