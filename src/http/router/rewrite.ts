export { asTarget, rewrittenPath } from '../../routing/rewrite';
