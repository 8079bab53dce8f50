// A RouteConfiguration with a virtual host for each service of a large mesh, which is sent whole
// whenever one of them changes, and of which a process uses few.
import * as wire from '../../wire/config';
import { MessageReader, type Read } from '../../wire/runtime';
import type { RouteConfiguration, VirtualHost } from '../model/routes';
import type { Validation } from '../validation';

/** How one virtual host is read, in the scope of its configuration. */
export interface HostValidator {
  /** It differs whenever the same bytes could give another virtual host. */
  readonly scope: string;
  readonly parts: RegExp;
  host(message: wire.VirtualHost, check: Validation): VirtualHost;
}

interface Remembered {
  readonly scope: string;
  /** The key is the bytes, as Latin-1. One with a skipped setting is left out, to be reported again. */
  readonly hosts: Map<string, VirtualHost>;
}

const byVersion = new WeakMap<object, Remembered>();

/**
 * Leaves each virtual host as bytes until its turn comes. Decoded all at once, they would outlive
 * several collections, and the heap would grow for good.
 */
export class HostReader extends MessageReader {
  /** The start and the end of each in turn. */
  private readonly bounds: number[] = [];

  override nested<M>(read: Read<M>, name: string, index: number, earlier?: M | null): M {
    if (name !== 'virtual_hosts') return super.nested(read, name, index, earlier);
    const length = this.size();
    this.bounds.push(this.pos, this.skip(length).pos);
    return null as M;
  }

  /** Those whose bytes were in the last version are not decoded again, and keep their identity. */
  validate(validator: HostValidator, check: Validation): readonly VirtualHost[] {
    const previous = check.previous as RouteConfiguration | undefined;
    const before = previous && byVersion.get(previous.virtualHosts);
    const known = before?.scope === validator.scope ? before.hosts : undefined;
    const hosts = new Map<string, VirtualHost>();
    const starts = this.bounds.filter((_, i) => i % 2 === 0);
    const all = check.each('virtual_hosts', starts, (start, index) => {
      const end = this.bounds[2 * index + 1] ?? start;
      const bytes = (this.buf as Buffer).toString('latin1', start, end);
      const { skips } = check;
      const host =
        known?.get(bytes) ?? validator.host(this.decodeHost(start, end, validator, check), check);
      if (check.skips === skips) hosts.set(bytes, host);
      return host;
    });
    byVersion.set(all, { scope: validator.scope, hosts });
    return all;
  }

  /** The one reader goes on counting fields, so that their limit is still for the whole resource. */
  private decodeHost(start: number, end: number, { parts }: HostValidator, check: Validation) {
    this.pos = start;
    this.len = end;
    this.unread = undefined;
    return check.decode(wire.route.VirtualHost, this, { parts });
  }
}
