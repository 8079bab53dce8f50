export { matchHost, noVirtualHost } from '../../routing/domains';
