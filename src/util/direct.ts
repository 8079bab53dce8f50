// Tells the mesh's own connections from the application's, which `auto` captures.

/** It is in the global registry, so that one copy of the package knows the connections of another. */
const DIRECT = Symbol.for('xds-mesh.direct');

/** Each is `host:port`, or a host on any port. */
const exempt = new Set<string>();
const exemptLookups = new Set<string>();

/** Marks the options of a `connect` or a `lookup`, which a library may pass on for us, as the mesh's own. */
export function direct<T extends object>(options: T): T {
  return Object.assign({ [DIRECT]: true }, options);
}

/** For the connections that a library opens for us with options of its own making. */
export function exemptAddress(address: string): void {
  exempt.add(address.toLowerCase());
}

/** For a name that a library looks up for us, whose failure must not wait for the mesh's word. */
export function exemptLookup(host: string): void {
  exemptLookups.add(host.toLowerCase().replace(/\.$/, ''));
}

export function isExemptLookup(host: string): boolean {
  return exemptLookups.has(host) || exempt.has(host);
}

export function isDirect(options: unknown): boolean {
  return typeof options === 'object' && options !== null && DIRECT in options;
}

export function isExempt(host: string, port: number): boolean {
  return exempt.has(host) || exempt.has(`${host.includes(':') ? `[${host}]` : host}:${port}`);
}
