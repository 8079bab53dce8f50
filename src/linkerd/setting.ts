import { isIP } from 'node:net';
import { XdsError } from '../util/errors';
import { quote } from '../util/text';

const UNIT_MS: Readonly<Record<string, number>> = {
  ms: 1,
  s: 1000,
  m: 60_000,
  h: 3_600_000,
  d: 86_400_000,
};

export interface HostPort {
  /** An IPv6 address has no brackets. */
  readonly host: string;
  readonly port: number;
}

/** One option, or else its variable. Its errors name whichever was used. */
export class Setting {
  private readonly value: unknown;
  private readonly origin: string;
  /** Both ways to set it. */
  readonly names: string;

  constructor(option: string, given: unknown, variable: string, text: string | undefined) {
    const value = given ?? text;
    this.value = typeof value === 'string' ? value.trim() || undefined : value;
    this.origin = given == null ? variable : `The option \`${option}\` (${variable})`;
    this.names = `${variable} (or the option \`${option}\`)`;
  }

  get isSet(): boolean {
    return this.value !== undefined;
  }

  invalid(problem: string): XdsError {
    return new XdsError('BOOTSTRAP_INVALID', `${this.origin} ${problem}`);
  }

  /** Throws unless it is set. */
  required(reason: string): this {
    if (this.isSet) return this;
    throw new XdsError('BOOTSTRAP_MISSING', `${this.names} must be set, because ${reason}`);
  }

  /** Empty if it is unset. */
  text(): string {
    const { value = '' } = this;
    if (typeof value !== 'string') throw this.invalid('must be a string');
    return value;
  }

  /** Kubernetes leaves `$(NAME)` as it is unless NAME is defined earlier in the list. */
  expanded(): string {
    const text = this.text();
    const [reference] = /\$\(\w+\)/.exec(text) ?? [];
    if (!reference) return text;
    throw this.invalid(`holds ${quote(reference)}: define that variable before this one`);
  }

  /** Text as it is, or an object as JSON. */
  token(): string {
    return typeof this.value === 'object' ? JSON.stringify(this.value) : this.expanded();
  }

  list(): string[] {
    const items: unknown[] = Array.isArray(this.value) ? this.value : this.text().split(',');
    return items.map(item => String(item).trim()).filter(Boolean);
  }

  /** A DNS name in lower case. Empty if it is unset. */
  identity(): string {
    const text = this.expanded().toLowerCase();
    if (!text || (text.length <= 253 && /^[\w-]+(\.[\w-]+)*$/.test(text) && !isIP(text)))
      return text;
    const example = 'web.shop.serviceaccount.identity.linkerd.cluster.local';
    throw this.invalid(`is ${quote(text)}, which is not a name like ${example}`);
  }

  /** In milliseconds. */
  duration(otherwise: number): number {
    const { value = otherwise } = this;
    if (typeof value === 'number' && value >= 0 && Number.isFinite(value)) return value;
    const text = typeof value === 'number' ? String(value) : this.text();
    const [, count, unit = ''] = /^(\d{1,15})(ms|s|m|h|d)$/.exec(text) ?? [];
    if (count ?? text === '0') return Number(count ?? 0) * (UNIT_MS[unit] ?? 0);
    throw this.invalid(`is ${quote(text)}, not a whole number with a unit: ms, s, m, h or d`);
  }

  /** A name or an IP address, and a port to connect to. */
  address(): HostPort {
    const address = parseHostPort(this.expanded());
    if (address?.port) return address;
    throw this.invalid(`is ${quote(this.text())}, which is not host:port`);
  }

  /** An IP address and a port, which may be 0 for any. */
  listenAddress(): HostPort | undefined {
    if (!this.isSet) return undefined;
    const address = parseHostPort(this.expanded());
    if (address && isIP(address.host)) return address;
    throw this.invalid(`is ${quote(this.text())}, which is not ip:port`);
  }
}

export function parseHostPort(text: string): HostPort | undefined {
  const [, v6, name, port] = /^(?:\[([^\]]+)\]|([\w.-]+)):(\d{1,5})$/.exec(text) ?? [];
  const host = v6 !== undefined && isIP(v6) === 6 ? v6 : name;
  return host && Number(port) <= 65_535 ? { host, port: Number(port) } : undefined;
}

export function formatHostPort({ host, port }: HostPort): string {
  return host.includes(':') ? `[${host}]:${port}` : `${host}:${port}`;
}
