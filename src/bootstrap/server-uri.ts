import type { Field } from './field';

function unixTarget(path: string, field: Field): string {
  if (/^\/*$/.test(path)) throw field.error('names no socket');
  // grpc-js would take the first directory for an authority, and dial what is left.
  if (/^\/\/[^/]/.test(path)) {
    throw field.error('has two slashes; write unix:///absolute/path or unix:relative/path');
  }
  return `unix:${path.replace(/^\/+/, '///')}`;
}

/** Turns `server_uri` into a target that grpc-js dials as the other gRPC libraries would. */
export function readServerUri(field: Field): string {
  const uri = field.string().trim();
  if (!uri) throw field.error('is required');
  // eslint-disable-next-line no-control-regex
  if (/[\x00-\x1f\u2028\u2029]/.test(uri)) throw field.error('has a control character in it');

  const [, prefix = '', rest = uri] = /^([a-z][a-z\d+.-]*):(.*)$/i.exec(uri) ?? [];
  const scheme = prefix.toLowerCase();
  if (scheme === 'unix') return unixTarget(rest, field);
  if (uri.startsWith('/')) throw field.error('is a path; write a socket as unix:///absolute/path');
  if (/\$[{(A-Za-z]|\{\{/.test(uri)) throw field.error('has a placeholder that was not filled in');
  if (/\s/.test(uri)) throw field.error('has a space in it');
  // The URI appears in errors and dumps, so it must not carry a password.
  if (uri.includes('@')) throw field.error('cannot hold a user name or password');
  if (/^\d+$/.test(rest) && prefix) {
    if (Number(rest) < 1 || Number(rest) > 65535) throw field.error('has a port outside 1-65535');
    // A host that is called "xds" or "dns" would be taken for a scheme.
    return scheme === 'xds' || scheme === 'dns' ? `dns:///${uri}` : uri;
  }

  switch (scheme) {
    case 'xds':
      throw field.error('cannot be an xds: target, which needs a control plane to be resolved');
    case 'http':
    case 'https':
    case 'grpc':
    case 'grpcs':
    case 'tcp':
      throw field.error(`must be host:port, without ${scheme}://; channel_creds chooses TLS`);
    case 'unix-abstract':
      throw field.error('names an abstract socket, which grpc-js cannot dial');
    case 'dns':
    case 'passthrough':
      if (/^\/\/[^/]*$/.test(rest)) throw field.error('has two slashes; write dns:///host:port');
      return `dns:${rest}`;
    default:
      return uri;
  }
}
