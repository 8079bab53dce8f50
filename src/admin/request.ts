import type { IncomingMessage } from 'node:http';

interface AdminRequest {
  readonly route: 'ready' | 'config_dump' | 'page' | 'view' | undefined;
  readonly parameters: URLSearchParams;
}

/**
 * Only Express says where a handler is mounted, so elsewhere the end of the path decides. A probe
 * of a misspelt `/ready` must fail, so a path with no final slash is the page only to a browser.
 */
export function parseRequest(request: IncomingMessage & { baseUrl?: string }): AdminRequest {
  const [path = '', ...query] = (request.url ?? '').split('?');
  const parameters = new URLSearchParams(query.join('?'));
  const last = path.split('/').findLast(Boolean);
  if (last === 'ready' || last === 'config_dump') return { route: last, parameters };
  if (request.baseUrl && last) return { route: undefined, parameters };
  if (parameters.has('view')) return { route: 'view', parameters };
  const isPage = path.endsWith('/') || request.headers.accept?.includes('text/html');
  return { route: isPage ? 'page' : undefined, parameters };
}
