// A RouteConfiguration with a virtual host for each service of a large mesh, which is sent whole
// whenever one of them changes, and of which a process uses few.
import { throwIfShort } from '../../util/descriptors';
import { messageOf } from '../../util/errors';
import * as wire from '../../wire/config';
import { fieldsAt, stringAt } from '../../wire/fields';
import { MessageReader, type Read } from '../../wire/runtime';
import type { RouteConfiguration, VirtualHost } from '../model/routes';
import { EAGER_ITEMS, type Validation } from '../validation';

/** How one virtual host is read, in the scope of its configuration. */
export interface HostValidator {
  /** It differs whenever the same bytes could give another virtual host. */
  readonly scope: string;
  readonly parts: RegExp;
  host(message: wire.VirtualHost, check: Validation): VirtualHost;
  domain(domain: string, check: Validation): string;
  failing(
    name: string,
    domains: readonly string[],
    problem: string,
    check: Validation,
  ): VirtualHost;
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
    // A fault in an update must be found now, so that the last good version is kept.
    const later = previous ? undefined : check.later;
    const hosts = new Map<string, VirtualHost>();
    const starts = this.bounds.filter((_, i) => i % 2 === 0);
    const all = check.each('virtual_hosts', starts, (start, index) => {
      const end = this.bounds[2 * index + 1] ?? start;
      const body = (this.buf as Buffer).subarray(start, end);
      const bytes = body.toString('latin1');
      const { skips } = check;
      let host = known?.get(bytes);
      if (!host && later && index >= EAGER_ITEMS) {
        const domains = check.each('domains', fieldsAt(body, 2), domain =>
          validator.domain(domain.toString(), check),
        );
        host = new DeferredHost(stringAt(body, 1), domains, { bytes, index, validator, later });
      }
      host ??= validator.host(this.decodeHost(start, end, validator, check), check);
      if (check.skips === skips) hosts.set(host instanceof DeferredHost ? host.bytes : bytes, host);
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

interface Deferral {
  readonly bytes: string;
  readonly index: number;
  readonly validator: HostValidator;
  readonly later: NonNullable<Validation['later']>;
}

/** All but its name and domains is validated when it is first read. If that fails, so do its requests. */
class DeferredHost implements VirtualHost {
  /** They are each object's own, so that it prints and copies as any other virtual host does. */
  static readonly #accessors = Object.fromEntries(
    (['routes', 'http', 'rateLimits', 'filterOverrides'] as const).map(key => {
      function get(this: DeferredHost): unknown {
        return (this.#value ??= this.#validate())[key];
      }
      return [key, { enumerable: true, get }];
    }),
  );

  declare readonly routes: VirtualHost['routes'];
  declare readonly filterOverrides: VirtualHost['filterOverrides'];
  readonly #deferral: Deferral;
  #value: VirtualHost | undefined;

  constructor(
    readonly name: string,
    readonly domains: readonly string[],
    deferral: Deferral,
  ) {
    this.#deferral = deferral;
    Object.defineProperties(this, DeferredHost.#accessors);
  }

  get bytes(): string {
    return this.#deferral.bytes;
  }

  #validate(): VirtualHost {
    const { bytes, index, validator, later } = this.#deferral;
    const { parts } = validator;
    const read = (check: Validation): VirtualHost => {
      try {
        const message = check.decode(wire.route.VirtualHost, Buffer.from(bytes, 'latin1'), {
          parts,
        });
        return validator.host(message, check);
      } catch (error) {
        throwIfShort(error);
        return validator.failing(this.name, this.domains, messageOf(error), check);
      }
    };
    return later(check =>
      check.within('virtual_hosts', () => check.within(index, () => read(check))),
    );
  }
}
