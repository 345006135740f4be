from mpunet_variants.cli.main import main

if __name__ == "__main__":
    main()
