// Moved.
export * from '../../routing/address-bits';
